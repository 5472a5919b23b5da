"""Other people's rules, as far as they decide the fate of one packet. For diagnosis; nothing here writes."""
