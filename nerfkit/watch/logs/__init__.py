"""Read what other programs print, and turn it into samples: nvidia-smi, and other trainers."""
