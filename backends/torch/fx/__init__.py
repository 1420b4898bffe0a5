"""Recording a `torch.fx` graph."""
