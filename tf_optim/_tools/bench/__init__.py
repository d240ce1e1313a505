"""`tf-optim bench`: our step beside its peers, interleaved in one run."""
