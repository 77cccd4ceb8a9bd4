"""LV-BERT in fairseq: the model, and its pre-training and fine-tuning tasks."""
