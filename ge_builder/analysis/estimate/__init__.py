"""What a step would need on boards, worked out on paper: memory, operations, traffic and a floor for its time."""
