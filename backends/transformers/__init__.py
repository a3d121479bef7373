"""Runs a decoder through transformers' own modeling code, on any torch device.

    architecture   finds the class, and builds it without weights
    probe          decides whether the model can be served, and how
    attention      the attention function that is registered with transformers
    decoder        splits the model into the body and the head that the runner calls
    weights        loads the checkpoint, and puts its matrices on Ferrule's ops
    model          the `Model` that joins these

The folder imports torch and transformers' models, and so is imported only for such a model.
"""
