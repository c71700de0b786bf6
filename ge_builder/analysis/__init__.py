"""What reads graphs and never changes them. Internal."""
