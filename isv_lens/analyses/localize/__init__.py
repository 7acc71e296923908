"""Where a behaviour can be controlled: activation patching, attribution patching and causal tracing."""
