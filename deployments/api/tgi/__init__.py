"""The routes and the wire format of Text Generation Inference (TGI) 3.3."""
