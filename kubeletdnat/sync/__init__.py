"""Making the kernel hold the desired state, round after round or once, and inspecting it without writing."""
