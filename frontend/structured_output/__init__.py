"""Structured output through llguidance.

The frontend describes a grammar (`definition`), a disposable process translates and checks it
(`translate`, `compile_check`), and the engine's process compiles and follows it (`compiler`,
`matcher`).
"""
