"""Runs in a real vLLM's workers, and writes out the weights that its kernels compute with."""

import etude_sparse_disk
import torch
from safetensors.torch import save_file


class Extension(etude_sparse_disk.Extension):
    def write_held_weights(self, folder):
        model = self.model_runner.get_model()
        held = {name: weight.data.clone() for name, weight in model.named_parameters()}
        for name, layer in model.named_modules():
            # A CPU keeps a matrix packed for its kernel, whose product with the identity is exact.
            if hasattr(layer, "cpu_linear") and not name.endswith("embed_tokens"):
                size = getattr(layer, "input_size_per_partition", None) or layer.embedding_dim
                identity = torch.eye(size, dtype=self.model_config.dtype)
                held[f"{name}.weight"] = layer.cpu_linear(
                    identity, layer.weight, None
                ).T.contiguous()
        save_file(held, f"{folder}/{self.rank}.safetensors")
