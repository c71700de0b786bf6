"""Making nodes, editing graphs and finding patterns in them. Whatever changes a graph goes through these."""
