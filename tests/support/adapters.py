"""Adapters made, saved and merged by PEFT."""

import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from deployments.cli.verify.reference import Reference


def write_adapter(base, out, **options):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):  # about tied embeddings
        config = LoraConfig(**{"init_lora_weights": False} | options)  # both factors are random
        get_peft_model(Reference(base).model, config).save_pretrained(out)
    return out


def merged(base, adapter):
    reference = Reference(base)
    reference.model = PeftModel.from_pretrained(reference.model, adapter).merge_and_unload()
    return reference
