"""Names to classifiers that take [0, 1] images and give logits."""
