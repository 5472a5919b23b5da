"""Following a packet's path step by step, to name the first step that is broken. Nothing here writes."""
