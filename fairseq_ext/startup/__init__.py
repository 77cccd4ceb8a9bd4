"""The import hook that patches fairseq and registers the plug-in when a process imports fairseq."""
