"""Child processes and the messages between them: the engine's process, ranks and replicas."""
