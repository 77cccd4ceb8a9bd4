#!/usr/bin/env bash
# Transformer-Tiny (Wu et al., 2021) on Multi30k English-German: BLEU on the lower-cased tokens of test2016.
# The settings are those of the authors' command, with the defaults of their fork of fairseq.
# It saves only by epoch: an epoch is short, and --patience counts every validation.

# shellcheck source-path=SCRIPTDIR source=lib.sh
source "$(dirname "$0")/lib.sh"

expects -s en -t de --tokenizer moses --lowercase --subwords bpe --vocab-size 10000

row tiny '41.02' --encoder-layers 4 --decoder-layers 4

translation multi30k_tokenized --arch deep_transformer --share-all-embeddings \
  --encoder-embed-dim 128 --encoder-ffn-embed-dim 256 --encoder-attention-heads 4 --decoder-attention-heads 4 \
  --no-encoder-normalize-before --no-decoder-normalize-before --dropout 0.3 --label-smoothing 0.1 \
  --tokens-per-update 8192 --max-update 8000 --patience 10 --adam-betas '(0.9,0.98)' --clip-norm 25 \
  --lr-scheduler inverse_sqrt --lr 5e-3 --warmup-init-lr 1e-7 --warmup-updates 2000 \
  --save-interval-updates 0 --average-last 10 --beam 5 --lenpen 1 --protocol nist
