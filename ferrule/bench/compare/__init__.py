"""`ferrule bench compare`, which measures Ferrule beside other installed CPU engines."""
