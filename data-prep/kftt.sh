#!/usr/bin/env bash
# The Kyoto Free Translation Task (Neubig, 2011): Wikipedia articles on Kyoto, Japanese to English, translated by NICT.
# It uses the untokenised text, so its BLEU is not comparable with scores on the tokenised release.

original=$0 # sbatch runs a copy of this script, and scontrol knows the original.
[[ -z ${SLURM_JOB_ID:-} || -f $(dirname "$0")/lib.sh ]] ||
  original=$(scontrol show job "$SLURM_JOB_ID" | sed -n '/^ *Command=/{s///;s/\.sh .*/.sh/;p;q;}')
# shellcheck source-path=SCRIPTDIR source=lib.sh
source "$(dirname "$original")/lib.sh"

text=kftt-data-1.0/data/orig/kyoto
unpack kftt/kftt-data-1.0.tar.gz "$text"-{train,dev,test}.{ja,en}

prepare -s ja -t en --train "$work/$text-train" --valid "$work/$text-dev" --test "$work/$text-test"
