"""Jobs that fill a resumable output folder, most of them through fairseq's own commands."""
