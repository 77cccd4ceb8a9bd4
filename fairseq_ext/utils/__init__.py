"""What any program needs: errors, files, text, options and registries."""
