"""`make bench`: tensorstore_ckpt beside its peers, in one run. It needs Linux."""
