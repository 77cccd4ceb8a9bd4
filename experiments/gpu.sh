#!/usr/bin/env bash
# Everything that waits for a GPU, in pieces of under ten minutes: `check`, the benchmark beside stock fairseq, the
# default recipe, and the study of depth with several runs on one GPU.
# Each call carries on for at most PIECE seconds. It exits with 0 when all is done, and with 3 when more is left.
#
# usage: [OUT=runs/gpu] [PIECE=540] [JOBS=4] [SMOKE=1] experiments/gpu.sh DATA [STAGE…]
#   DATA     a prepared folder, such as that of data-prep/kftt.sh
#   STAGE    check, benchmark, recipe or study (default: all, in that order)
#   SMOKE=1  a rehearsal with tiny models, which needs no GPU

set -euo pipefail

experiments=$(dirname "$0") out=${OUT:-runs/gpu} piece=${PIECE:-540}
die() { printf 'gpu: error: %s\n' "$*" >&2; exit 2; }

if [[ ${1:--h} == -h || $1 == --help ]]; then
  sed -n '2,/^$/s/^# \?//p' "$0"
  exit
fi
[[ -d $1 ]] || die "there is no folder $1; run data-prep/kftt.sh first"
command -v fairseq-ext >/dev/null || die "fairseq-ext is not on PATH; activate the environment that it is in"
python=$(dirname "$(realpath "$(command -v fairseq-ext)")")/python
data=$1 stages=("${@:2}")
((${#stages[@]})) || stages=(check benchmark recipe study)
for name in "${stages[@]}"; do
  [[ $name =~ ^(check|benchmark|recipe|study)$ ]] || die "there is no stage $name; see --help"
done

if [[ ${SMOKE:-0} == 1 ]]; then
  narrow=(--encoder-embed-dim 32 --encoder-ffn-embed-dim 32)
  cases=(train-small) benchmark=(--smoke --rounds 1)
  recipe=(--beam 1 -- "${narrow[@]}" --max-update 3)
  study=(--only thin-3 --updates 3 --seeds 1 --beam 1 -- "${narrow[@]}")
else
  "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' ||
    die "torch finds no GPU; set SMOKE=1 to rehearse without one"
  cases=(train-deep train-small muon-deep) benchmark=(--gpu)
  recipe=(--minutes 5)
  study=(--updates 6000 --tokens-per-update 4096 --seeds 1 2)
fi

# stage NAME COMMAND…: runs the command unless it is done. `run` and `study` save on SIGTERM, and resume.
stage() {
  local name=$1 left=$((piece - SECONDS)) status=0
  [[ ! -e $out/$name.txt ]] || return 0
  # A stage that cannot resume gets a whole piece, so that it always has the time to finish.
  if ((left > 0)) && [[ -z ${worked:-} || $name == recipe || $name == study ]]; then
    worked=yes
    timeout --foreground --kill-after 50 "$left" "${@:2}" >"$out/$name.part" || status=$?
  else
    status=124
  fi
  if ((status == 124)); then
    printf 'gpu: %s is not finished; run this again\n' "$name" >&2
    exit 3
  fi
  cat "$out/$name.part"
  ((status == 0)) || exit "$status"
  mv "$out/$name.part" "$out/$name.txt"
}

mkdir -p "$out"
for name in "${stages[@]}"; do
  case $name in
    check) stage check fairseq-ext check ;;
    benchmark)
      for each in "${cases[@]}"; do
        stage "$each" "$python" "$experiments/benchmarks/speed.py" --small "$data" --large "$data" \
          --cases "$each" "${benchmark[@]}"
      done ;;
    recipe) stage recipe fairseq-ext run "$data" --out "$out/recipe" "${recipe[@]}" ;;
    study)
      first=${CUDA_VISIBLE_DEVICES:-0}
      CUDA_VISIBLE_DEVICES=${first%%,*} stage study fairseq-ext study "$data" --out "$out/study" \
        --systems "$experiments/study/kyoto.ini" --jobs "${JOBS:-4}" "${study[@]}" ;;
  esac
done
