"""A run goes in, findings come out: the engine, AWS's rules and the diagnosis."""
