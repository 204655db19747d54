"""The shared space: a branch for images, a branch for text, and the file that keeps them."""

from __future__ import annotations

import json
from collections.abc import Sequence

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import nn

from univ_ray.errors import InputError, check_format
from univ_ray.models.devices import to_safetensors, upload
from univ_ray.models.heads import Branch
from univ_ray.multimodal.text import Rows, TextFeatures, dense
from univ_ray.storage import Location

SPACE_FORMAT = 1
_ROWS_AT_ONCE = 1024


class Space(nn.Module):
    def __init__(self, image: Branch, text: Branch, features: TextFeatures) -> None:
        super().__init__()
        self.image = image
        self.text = text
        self.features = features

    def of_images(self, features: np.ndarray) -> np.ndarray:
        return self.project(self.image, features)

    def of_texts(self, texts: Sequence[str]) -> np.ndarray:
        return self.project(self.text, self.features(texts))

    @torch.no_grad()
    def project(self, branch: Branch, rows: Rows) -> np.ndarray:
        branch.eval()
        starts = range(0, max(1, rows.shape[0]), _ROWS_AT_ONCE)
        parts = (upload(dense(rows[s : s + _ROWS_AT_ONCE]), branch.mean.device) for s in starts)
        return torch.cat([branch(part) for part in parts]).cpu().numpy()

    def save(self, file: Location) -> None:
        about = {"format": SPACE_FORMAT, "image": self.image.config, "text": self.text.config}
        about |= {"words": self.features.words, "encoder": self.features.encoder}
        text = torch.frombuffer(bytearray(json.dumps(about).encode()), dtype=torch.uint8)
        more = {"about": text, "table": torch.tensor(self.features.table)}
        file.write_bytes(to_safetensors(self.state_dict() | more))

    @classmethod
    def load(cls, file: Location) -> Space:
        try:
            tensors = safetensors.torch.load(file.required().read_bytes())
            about = json.loads(tensors.pop("about").numpy().tobytes())
        except (SafetensorError, KeyError) as error:
            raise InputError(f"{file}: damaged ({error}). Run the job again.") from None
        check_format(about["format"], SPACE_FORMAT, file)
        features = TextFeatures(about["words"], tensors.pop("table").numpy(), about["encoder"])
        space = cls(Branch(**about["image"]), Branch(**about["text"]), features)
        space.load_state_dict(tensors)
        return space.eval()
