"""k-medoids: PAM and CLARANS."""
