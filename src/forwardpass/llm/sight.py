"""Whether a model can see, and its tower, which is opened at the first picture."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from forwardpass.checkpoint.checkpoint import Checkpoint
from forwardpass.checkpoint.open import open_checkpoint
from forwardpass.errors import ModelError, RequestError
from forwardpass.models.vision.kinds import SUPPORTED, Kind, has_tower, kind_for
from forwardpass.text.prompt.pictures import Markers, find_views, with_tokens

if TYPE_CHECKING:
    from forwardpass.images.reader import PictureReader
    from forwardpass.images.views import Layout, Placed
    from forwardpass.llm.loading import Source
    from forwardpass.llm.request import Request
    from forwardpass.models.model import Model
    from forwardpass.models.vision.stored import StoredTower
    from forwardpass.models.vision.tower import Tower
    from forwardpass.text.tokenizer.vocabulary import Vocabulary


class Sight:
    """`kind` is None for a model that can't see."""

    def __init__(
        self, source: Source, checkpoint: Checkpoint, vocabulary: Vocabulary, mmproj: Source | None
    ) -> None:
        self._source, self.checkpoint = source, checkpoint
        self._given = None if mmproj is None else _open_mmproj(mmproj)
        self._lock = threading.Lock()
        self._opened: tuple[Tower, PictureReader] | None = None
        self.kind: Kind | None = None
        self.vocabulary = vocabulary  # with the pictures' markers as added tokens
        if (kind := kind_for(checkpoint)) and self._may_have_tower():
            marked = with_tokens(vocabulary, kind.needed)
            self.kind, self.vocabulary = (kind, marked) if marked else (None, vocabulary)
        if self._given and not self.kind:
            raise ModelError(f"{checkpoint.name} can't use an mmproj; only {SUPPORTED} can")

    def join(self, model: Model, quant: str | None) -> Model:
        """The text model, made ready for the tower's rows."""
        self._quant, self._model = quant, model
        if self.kind:
            from forwardpass.models.vision.seeing import seeing

            self._model = seeing(model, self.checkpoint, self.kind)
        if self._given:
            self._open()  # a wrong file is refused now
        return self._model

    def markers(self) -> Markers | None:
        if not self.kind:
            return None
        # Some files of Gemma 3 have no such token, or no embedding for it. Nothing reads it.
        token = self.vocabulary.added.by_text.get(self.kind.row_token)
        row = token.id if token and token.id < self._model.config.vocab_size else 0
        return Markers(self.kind.marker, self.kind.tokens, row)

    def read(self, sources: Sequence[object], context: int | None, untrusted: bool) -> list[Layout]:
        return self._open()[1].read(sources, context, untrusted)

    def place(self, request: Request, ids: list[int], context: int | None) -> list[Placed]:
        """The request's `pictures`, within its prompt of token ids."""
        layouts = (
            self.read(request.pictures, context, request.untrusted) if request.pictures else ()
        )
        markers = self.markers()
        return find_views(ids, layouts, markers.row_token) if layouts and markers else []

    def tower(self) -> Tower:
        return self._open()[0]

    def stored(self) -> StoredTower | None:
        """None if the model turns out to have no tower."""
        from forwardpass.models.vision.stored import stored_tower

        holder = self.holder() if self.kind else None
        if not (holder and self.kind):
            return None
        stored = stored_tower(holder, self.kind, self._model.config.width)
        if self._quant is None:
            return stored
        from forwardpass.convert.mix import find_mix
        from forwardpass.convert.towers import quantized_tower

        return quantized_tower(stored, find_mix(self._quant))

    def _open(self) -> tuple[Tower, PictureReader]:
        with self._lock:
            if self._opened is None:
                if (stored := self.stored()) is None:
                    raise self._blind()
                self._opened = self._build(stored)
            return self._opened

    def _build(self, stored: StoredTower) -> tuple[Tower, PictureReader]:
        from forwardpass.images.families import Cutter
        from forwardpass.images.reader import PictureReader
        from forwardpass.models.vision.build import build_tower

        tower, settings, rows = build_tower(stored), stored.settings, self._model.pictures
        assert rows
        if len(tower.levels) != rows.levels or 0 < rows.block < tower.most_tokens:
            raise ModelError(
                f"{settings.label} makes other rows than {self.checkpoint.name} reads; "
                "give this model's own tower as `mmproj`"
            )
        stamps = sorted({t.origin.stamp for t in stored.tensors.values() if t.origin})
        salt = ascii((stamps, settings.values, self._quant)).encode()  # rows may outlive the files
        cutter = Cutter(settings, tower.patch * tower.merge, salt)
        return tower, PictureReader(stored.kind.name, cutter)

    def _may_have_tower(self) -> bool:
        checkpoint = self.checkpoint
        if self._given or checkpoint.modelfile.projector or has_tower(checkpoint):
            return True
        if checkpoint.format != "gguf":
            return False
        from forwardpass.checkpoint.projector import may_have_projector

        return may_have_projector(self._source, checkpoint)

    def holder(self) -> Checkpoint | None:
        """The checkpoint that has the tower's tensors."""
        from forwardpass.checkpoint.projector import find_projector
        from forwardpass.models.vision.stored import fits

        checkpoint, kind, width = self.checkpoint, self.kind, self._model.config.width
        if self._given:
            return self._given
        if checkpoint.modelfile.projector:
            return open_checkpoint(checkpoint.modelfile.projector)
        if has_tower(checkpoint):
            return checkpoint
        assert kind
        return find_projector(self._source, checkpoint, lambda other: fits(other, kind, width))

    def _blind(self) -> RequestError:
        checkpoint = self.checkpoint
        remedy = f"use one of {SUPPORTED}"
        if checkpoint.format == "gguf" and kind_for(checkpoint):
            remedy = f"if it has an mmproj file, give that as `mmproj`; or {remedy}"
        has = "no vision tower"
        if has_tower(checkpoint):
            has = "a kind of vision tower that is not supported"
        return RequestError(
            f"{checkpoint.name} has {has}, so it can't see pictures: {remedy}", "messages"
        )


def _open_mmproj(path: Source) -> Checkpoint:
    if not (isinstance(path, str | os.PathLike) and os.path.isfile(os.path.expanduser(path))):
        raise ModelError(
            f"mmproj is {str(path)[:200]!r}, which is no file; give a GGUF file's path"
        )
    checkpoint = open_checkpoint(path)
    if checkpoint.format != "gguf" or not has_tower(checkpoint):
        raise ModelError(f"{path} holds no vision tower; give the model's mmproj file")
    return checkpoint
