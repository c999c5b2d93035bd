"""Hugging Face models, pinned to a revision, loaded lazily and shared within the process."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
lazy from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoTokenizer,
)
lazy from transformers.utils.logging import set_tqdm_hook

from knot.errors import KnotError, summarize_error
from knot.runtime.locks import with_model_lock
from knot.runtime.progress import loading_bars_disabled
from knot.runtime.storage import PathLike, hash_files, hash_values, read_json

_DTYPES = ("float32", "bfloat16", "float16")
WEIGHTS_FILE_NAME = "model.safetensors"
_NO_BAR = {"disable": True}
_MODEL_FILE_SUFFIXES = {".json", ".safetensors", ".bin", ".model", ".txt", ".jinja"}

# The teacher, judge and generator can be the same model, which may fit on the GPU only once.
_model_cache: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


def can_generate(config: Any) -> bool:
    """Return whether `config` is that of a causal or sequence-to-sequence model."""
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder:
        return bool(getattr(config, "is_decoder", False))
    return config.is_encoder_decoder or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING


def get_default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def resolve_device(name: str) -> torch.device:
    """Return the device `name`: a torch device string, `gpu`, or `auto` for a GPU if available."""
    name = get_default_device() if name == "auto" else name
    try:
        return torch.empty(0, device="cuda" if name == "gpu" else name).device
    except (RuntimeError, AssertionError) as error:
        raise KnotError(f"cannot use device {name!r}: {summarize_error(error)}") from None


def has_native_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions that torch's matrix products use."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


def _resolve_dtype(name: str, device: torch.device) -> str:
    if name == "auto":
        has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(False)
        return "bfloat16" if has_bfloat16 else "float32"
    if name not in _DTYPES:
        raise KnotError(f"dtype must be auto or one of {', '.join(_DTYPES)}; got {name!r}")
    return name


class Checkpoint(NamedTuple):
    """The stored config and weights of a model, and the device and dtype that it runs in.

    Attributes:
        config: the contents of `config.json`.
        tensors: memory-mapped, and named without the prefix of the base model, such as `bert.`.
    """

    config: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    device: torch.device
    dtype: torch.dtype

    def load_tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise KnotError(f"it has no weights for {name}")
        return self.tensors[name].to(self.device, self.dtype)


class PretrainedModel:
    """A reference to a model. The constructor reads its config and does not load its weights.

    Args:
        name: a Hub id or a local directory.
        revision: a Hub revision, or the expected fingerprint of the directory.
        dtype: `float32`, `bfloat16`, `float16`, or `auto` for bfloat16 on a GPU that supports it
            and float32 otherwise.
        device: see `resolve_device`.

    Attributes:
        revision: the Hub commit hash, or the fingerprint of the directory's model files.
        config_fields: the contents of its `config.json`.
    """

    def __init__(
        self, name: PathLike, revision: str | None = None, dtype: str = "auto", device: str = "auto"
    ) -> None:
        self.device = resolve_device(device)
        self.dtype = _resolve_dtype(dtype, self.device)
        directory = Path(name).expanduser()
        is_local = directory.is_dir()
        self.name = str(directory.resolve() if is_local else name)
        with self.convert_load_errors():
            if is_local:
                files = (p for p in directory.iterdir() if p.suffix in _MODEL_FILE_SUFFIXES)
                self.revision = hash_files(sorted(files))
            else:
                directory = Path(
                    hf_hub_download(self.name, "config.json", revision=revision)
                ).parent
                self.revision = directory.name
            self._hub_options = {} if is_local else {"revision": self.revision}
            self.config_fields: dict[str, Any] = read_json(directory / "config.json")
        if is_local and revision not in (None, self.revision):
            raise KnotError(f"the files in {self.name} are not those of revision {revision}")

    @cached_property
    def config(self) -> Any:
        """The transformers config. Reading it imports that library, which takes a second."""
        with self.convert_load_errors():
            return self._load_pretrained(AutoConfig)

    def find_file(self, file_name: str) -> Path | None:
        """Return the local path of the model's file `file_name`, or None if it has none."""
        if not self._hub_options:
            return path if (path := Path(self.name, file_name)).exists() else None
        with self.convert_load_errors(), suppress(EntryNotFoundError):
            return Path(hf_hub_download(self.name, file_name, revision=self.revision))
        return None

    @contextmanager
    def convert_load_errors(self) -> Iterator[None]:
        """Report any error in the block as a `KnotError` that names the model."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise KnotError(f"model {self.name!r} does not fit on {self.device}") from None
        except Exception as error:
            reason = summarize_error(error)
            if isinstance(error, LocalEntryNotFoundError) or "couldn't connect" in reason:
                reason = "the Hub request failed; check its name, the network and HF_HUB_OFFLINE"
            raise KnotError(f"cannot load model {self.name!r}: {reason}") from None

    @with_model_lock
    def _load_pretrained(self, auto_class: Any, **options: Any) -> Any:
        return auto_class.from_pretrained(
            self.name, trust_remote_code=False, **self._hub_options, **options
        )

    @cached_property
    def tokenizer(self) -> Any:
        with self.convert_load_errors():
            return self._load_pretrained(AutoTokenizer)

    @with_model_lock
    def load_model(self, auto_class: Any) -> Any:
        """Return the frozen model on `device`, loading it unless it is already in memory.

        The result is shared and must not be modified; see `copy_with_shared_weights`.

        Args:
            auto_class: the transformers class that builds it, such as `AutoModelForCausalLM`.
        """
        key = (self.name, self.revision, self.dtype, self.device, auto_class)
        if (model := _model_cache.get(key)) is None:
            if loading_bars_disabled.is_set():
                set_tqdm_hook(lambda factory, args, fields: factory(*args, **fields | _NO_BAR))
            with self.convert_load_errors():
                # With `device_map`, each tensor goes from the memory-mapped checkpoint to the
                # device, so host memory never holds a converted copy of the model.
                model, loading_info = self._load_pretrained(
                    auto_class,
                    dtype=getattr(torch, self.dtype),
                    device_map=None if self.device.type == "cpu" else self.device,
                    # By default, a model on a GPU downloads and runs unpinned Hub kernels.
                    use_kernels=False,
                    output_loading_info=True,
                )
                # transformers initializes missing weights randomly. Knot uses no pooler.
                if missing := [k for k in loading_info["missing_keys"] if "pooler" not in k]:
                    raise KnotError(f"it has no weights for {min(missing)}")
            _model_cache[key] = model.eval().requires_grad_(False)
        return model

    @with_model_lock
    def load_plain_model(self, model_class: Callable[[Checkpoint], nn.Module], prefix: str) -> Any:
        """Like `load_model`, for a model that Knot implements. It requires `WEIGHTS_FILE_NAME`.

        Args:
            model_class: builds the model.
            prefix: that of the base model's weights, which is removed from their names.
        """
        key = (self.name, self.revision, self.dtype, self.device, model_class)
        if (model := _model_cache.get(key)) is None:
            path = self.find_file(WEIGHTS_FILE_NAME)
            with self.convert_load_errors():
                tensors = {n.removeprefix(prefix): t for n, t in load_file(str(path)).items()}
                dtype = getattr(torch, self.dtype)
                model = model_class(Checkpoint(self.config_fields, tensors, self.device, dtype))
            _model_cache[key] = model
        return model

    @property
    def is_bfloat16_checkpoint(self) -> bool:
        return bool((self.config.dtype or self.config.get_text_config().dtype) == torch.bfloat16)

    @property
    def batch_tokens(self) -> int:
        """The number of tokens in a forward pass that saturates the device."""
        return 2048 if self.device.type == "cpu" else 8192

    @property
    def pair_batch_tokens(self) -> int:
        """The batch size for short text pairs, of which a full batch would be largely padding."""
        return self.batch_tokens // (5 if self.device.type == "cpu" else 2)


def copy_with_shared_weights[Model: nn.Module](model: Model) -> Model:
    """Return a copy of `model` with separate modules, hooks and configs, and the same tensors."""
    tensors = [*model.parameters(), *model.buffers()]
    model_copy = deepcopy(model, {id(tensor): tensor for tensor in tensors})
    # The model cache holds weak references, and would load the weights again if `model` were
    # freed. Writing to `vars` avoids registering `model` as a submodule.
    vars(model_copy)["_source_model"] = model
    return model_copy


def hash_weights(module: nn.Module) -> str:
    """Return a fingerprint of the state dict of `module`."""
    return hash_values(sha256(save(module.state_dict())).hexdigest())


def batch_by_length(lengths: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
    """Yield batches of indices into `lengths`, longest first.

    Args:
        lengths: the length of each sequence.
        max_tokens: the maximum padded size of a batch of more than one sequence.
    """
    order = sorted(range(len(lengths)), key=lambda i: -lengths[i])
    start = 0
    while start < len(order):
        batch_size = max(1, max_tokens // max(1, lengths[order[start]]))
        yield order[start : start + batch_size]
        start += batch_size


def pad_token_ids(
    rows: Sequence[Sequence[int]], device: torch.device, *, left: bool = False
) -> tuple[Tensor, Tensor]:
    """Return `input_ids`, padded with 0, and `attention_mask`, both [rows, max length].

    Args:
        rows: the token ids of each sequence.
        device: the device of the results.
        left: whether the padding precedes the tokens.
    """
    side: Literal["left", "right"] = "left" if left else "right"
    tensors = [torch.from_numpy(np.fromiter(row, np.int64, len(row))) for row in rows]
    padded = pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side=side).to(device)
    return padded.clamp(min=0), (padded >= 0).long()
