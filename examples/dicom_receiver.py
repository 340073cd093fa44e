"""Receive CT slices, segment them as they arrive, and send a DICOM SEG back once the sender has finished.

python examples/dicom_receiver.py --port 11112 --reply-port 11113

It needs pynetdicom. Plain DICOM has neither encryption nor a login, so both ports are on loopback.
"""

import argparse
import signal
import tempfile
import threading
from pathlib import Path

from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, SegmentationStorage
from pynetdicom import AE, ALL_TRANSFER_SYNTAXES, Association, evt

from runtime import Result, SegmentationError, Segmenter, Stream

LOOPBACK = "127.0.0.1"
SUCCESS, CANNOT_UNDERSTAND = 0x0000, 0xC000


class Receiver:
    """Each association has a thread of its own, and they all share one Segmenter."""

    def __init__(self, segmenter: Segmenter, reply_port: int) -> None:
        self._segmenter, self._reply_port = segmenter, reply_port
        self._streams: dict[Association, dict[str, Stream]] = {}
        self._refused: dict[Association, set[str]] = {}

    def on_store(self, event: evt.Event) -> int:
        dataset = event.dataset
        dataset.file_meta = event.file_meta  # It says how the pixels are encoded.
        streams, series = self._streams.setdefault(event.assoc, {}), str(dataset.get("SeriesInstanceUID"))
        try:
            if series not in streams:
                streams[series] = self._segmenter.stream()
            masks = streams[series].push(dataset)
        except SegmentationError as error:
            print(f"refused a slice: {error}", flush=True)
            self._refused.setdefault(event.assoc, set()).add(series)
            return CANNOT_UNDERSTAND
        for ready in masks:
            print(f"slice {ready.number}: {(ready.mask > 0).sum()} pixels", flush=True)
        return SUCCESS

    def on_release(self, event: evt.Event) -> None:
        """A series with a refused slice gets no reply: its mask could lack an end of the organ."""
        refused = self._refused.pop(event.assoc, set())
        for series, stream in self._streams.pop(event.assoc, {}).items():
            try:
                if series in refused:
                    raise SegmentationError("some of the series' slices were refused")
                self._reply(stream.finish())
            except (SegmentationError, ConnectionError) as error:
                print(f"no SEG was sent: {error}", flush=True)

    def on_abort(self, event: evt.Event) -> None:
        self._streams.pop(event.assoc, None)
        self._refused.pop(event.assoc, None)

    def _reply(self, result: Result) -> None:
        sender = AE("SLABSEG")
        sender.add_requested_context(SegmentationStorage, ExplicitVRLittleEndian)
        with tempfile.TemporaryDirectory() as folder:
            result.save_dicom_seg(path := Path(folder, "seg.dcm"))
            association = sender.associate(LOOPBACK, self._reply_port)
            if not association.is_established:
                raise ConnectionError(f"nothing takes a SEG on port {self._reply_port}")
            status = association.send_c_store(path).get("Status")
            association.release()
        if status != SUCCESS:
            raise ConnectionError(f"the SEG was not stored (status {status})")
        print(f"sent a SEG: {result.volumes_ml}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=11112, help="0 takes a free one")
    parser.add_argument("--reply-port", type=int, default=11113)
    parser.add_argument("--model", default="liver")
    arguments = parser.parse_args()

    stop = threading.Event()
    signal.signal(signal.SIGINT, lambda *_: stop.set())
    listener = AE("SLABSEG")
    listener.add_supported_context(CTImageStorage, ALL_TRANSFER_SYNTAXES)
    with Segmenter(arguments.model) as segmenter:
        receiver = Receiver(segmenter, arguments.reply_port)
        handlers: list[evt.EventHandlerType] = [
            (evt.EVT_C_STORE, receiver.on_store),
            (evt.EVT_RELEASED, receiver.on_release),
            (evt.EVT_ABORTED, receiver.on_abort),
        ]
        server = listener.start_server((LOOPBACK, arguments.port), block=False, evt_handlers=handlers)
        assert server is not None
        print(f"listening on port {server.server_address[1]}", flush=True)
        stop.wait()
        listener.shutdown()


if __name__ == "__main__":
    main()
