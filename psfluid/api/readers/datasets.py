"""Datasets: MultiSlot files and how to batch them, for `train_from_dataset` and `fluid.train`."""

import os
import random
import warnings
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn

import numpy as np

from psfluid.api.variable import Variable
from psfluid.data.multislot import Files, MultiSlotSource, Rows, Slot

__all__ = ["DatasetBase", "DatasetFactory", "InMemoryDataset", "QueueDataset"]


def _positive(name: str, value: int) -> int:
    if int(value) < 1:
        raise ValueError(f"{name} must be positive, not {value}")
    return int(value)


def _is_shared(fleet: Any) -> bool:
    return fleet is not None and fleet.worker_num() > 1


class DatasetBase:
    """Files whose lines hold, for each variable of `set_use_var`, a count and then that many values."""

    def __init__(self) -> None:
        self.filelist: list[str] = []
        self.thread_num = 1
        self._batch_size, self._command = 32, "cat"
        self._slots: tuple[Slot, ...] = ()
        self._variables: Sequence[Variable] = ()

    def set_filelist(self, filelist: Sequence[str | os.PathLike[str]]) -> None:
        """The files to read. Their names are taken literally."""
        if isinstance(filelist, str):
            raise TypeError(f"set_filelist takes a list of paths, such as [{filelist!r}]")
        self.filelist = [os.fspath(path) for path in filelist]

    def set_use_var(self, var_list: Sequence[Variable]) -> None:
        """The variables that a line feeds, in its order."""
        self._variables = var_list = list(var_list)
        self._slots = tuple(Slot(var.name, var.desc.type) for var in var_list)

    def set_pipe_command(self, pipe_command: str) -> None:
        """A shell command that turns a file, on its standard input, into MultiSlot text."""
        self._command = pipe_command

    def set_batch_size(self, batch_size: int) -> None:
        """How many lines make a batch. The last may have fewer."""
        self._batch_size = _positive("batch_size", batch_size)

    def set_thread(self, thread_num: int) -> None:
        """How many files are read at a time."""
        self.thread_num = _positive("thread_num", thread_num)

    def source(self) -> MultiSlotSource:
        """The batches as they are set up now: a picklable `(rank, trainers, epoch) -> iterator of feeds`."""
        return MultiSlotSource(self._used_slots(), self._batch_size, self._files(self.thread_num))

    def _used_slots(self) -> tuple[Slot, ...]:
        if not self._slots:
            raise ValueError("the Dataset has no variables: call set_use_var first")
        return self._slots

    def _files(self, threads: int) -> Files:
        # One trainer of a cluster may have been dealt none.
        if not self.filelist and not any(var.block.program.part for var in self._variables):
            raise ValueError("the Dataset has no files: give set_filelist some")
        return Files(tuple(self.filelist), self._command, threads, os.getcwd())

    def _unsupported(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "a Dataset reads local MultiSlot text: no HDFS, instance ids, merging or slot shuffling"
        )

    set_hdfs_config = set_download_cmd = set_fea_eval = slots_shuffle = set_merge_by_lineid = _unsupported
    set_pv_batch_size = set_rank_offset = _unsupported

    def _off_only(self, enabled: bool) -> None:
        if enabled:
            self._unsupported()

    def set_parse_ins_id(self, parse_ins_id: bool) -> None:
        self._off_only(parse_ins_id)

    def set_parse_content(self, parse_content: bool) -> None:
        self._off_only(parse_content)

    def set_parse_logkey(self, parse_logkey: bool) -> None:
        self._off_only(parse_logkey)

    def set_merge_by_sid(self, merge_by_sid: bool) -> None:
        self._off_only(merge_by_sid)

    def set_enable_pv_merge(self, enable_pv_merge: bool) -> None:
        self._off_only(enable_pv_merge)


class QueueDataset(DatasetBase):
    """A Dataset that reads its files on every pass, and keeps only a few blocks of them in memory."""

    def local_shuffle(self, fleet: Any = None) -> NoReturn:
        """Refused: only rows in memory can be shuffled."""
        raise NotImplementedError("a QueueDataset cannot shuffle: use an InMemoryDataset")

    global_shuffle = local_shuffle


class InMemoryDataset(DatasetBase):
    """A Dataset that reads its files once, in `load_into_memory`, and can shuffle their rows."""

    def __init__(self) -> None:
        super().__init__()
        self._rows: Rows | None = None
        self._loaded_slots: tuple[Slot, ...] = ()
        self._loading: Future | None = None
        self._seed: int | None = None

    def load_into_memory(self) -> None:
        """Add the rows of the files to those in memory."""
        self._load(self._files(self.thread_num), self._used_slots())

    def preload_into_memory(self, thread_num: int | None = None) -> None:
        """Start `load_into_memory` in a thread. `wait_preload_done` ends it."""
        self.wait_preload_done()
        pool = ThreadPoolExecutor(1, "psfluid-reader")
        self._loading = pool.submit(self._load, self._files(thread_num or self.thread_num), self._used_slots())
        pool.shutdown(wait=False)

    def wait_preload_done(self) -> None:
        """Wait for `preload_into_memory`, and raise its error if it had one."""
        loading, self._loading = self._loading, None
        if loading:
            loading.result()

    def release_memory(self) -> None:
        """Forget the rows."""
        self.wait_preload_done()
        self._rows = self._seed = None

    def local_shuffle(self) -> None:
        """Put the rows in an order drawn from Python's `random`. `fluid.train` then takes a new one for each epoch."""
        self._seed = random.getrandbits(64)

    def global_shuffle(self, fleet: Any = None, thread_num: int = 12) -> None:
        """Shuffle the rows. They stay with the trainer that read them."""
        if _is_shared(fleet):
            warnings.warn("global_shuffle shuffles each trainer's rows, and moves none between trainers", stacklevel=2)
        self.local_shuffle()

    def get_memory_data_size(self, fleet: Any = None) -> int:
        """The number of rows in this process, or with `fleet`, in all its workers, each of which must ask."""
        rows = np.array([0 if self._rows is None else len(self._rows)])
        if _is_shared(fleet):
            fleet.all_reduce_worker(rows, rows)
        return rows.item()

    get_shuffle_data_size = get_memory_data_size

    def _tuning(self, *args: Any, **kwargs: Any) -> None:
        """A setting of Fluid's queues, which cannot change a result."""

    set_queue_num = set_fleet_send_batch_size = set_fleet_send_sleep_seconds = _tuning

    def source(self) -> MultiSlotSource:
        self.wait_preload_done()
        if self._rows is None:
            raise ValueError("the InMemoryDataset holds no rows: call load_into_memory first")
        self._check_slots(self._slots)
        return MultiSlotSource(self._slots, self._batch_size, self._rows, self._seed)

    def _load(self, files: Files, slots: tuple[Slot, ...]) -> None:
        self._check_slots(slots)
        rows = Rows.joined(files.read(slots))
        self._rows, self._loaded_slots = rows if self._rows is None else Rows.joined([self._rows, rows]), slots

    def _check_slots(self, slots: tuple[Slot, ...]) -> None:
        if self._rows is not None and [slot.type for slot in slots] != [slot.type for slot in self._loaded_slots]:
            raise ValueError("the rows in memory were read for other variables: call release_memory, and load again")


class DatasetFactory:
    """Makes Datasets by name."""

    def create_dataset(self, datafeed_class: str = "QueueDataset") -> Any:
        """A new "QueueDataset" or "InMemoryDataset"."""
        classes = {cls.__name__: cls for cls in (QueueDataset, InMemoryDataset)}
        if datafeed_class not in classes:
            raise ValueError(f"there is no dataset class {datafeed_class!r}, only {' and '.join(classes)}")
        return classes[datafeed_class]()
