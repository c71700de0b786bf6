"""What real ranks, `simulate` and `check` share: requests, the matching rule and the reduction kernel. Internal."""
