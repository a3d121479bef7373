"""`ferrule bench compare`: Ferrule beside the CPU peers that are installed."""
