"""From prototypes, ours or those in REG_OP headers, to typed ES functions. Internal."""
