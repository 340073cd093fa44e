"""Who may open an association, and what may be sent over it."""

from typing import NamedTuple

from pydicom import uid
from pynetdicom import PYNETDICOM_IMPLEMENTATION_UID, PYNETDICOM_IMPLEMENTATION_VERSION
from pynetdicom.pdu import A_ASSOCIATE_AC, A_ASSOCIATE_RJ, A_ASSOCIATE_RQ
from pynetdicom.pdu_primitives import A_ASSOCIATE, ImplementationVersionNameNotification
from pynetdicom.presentation import PresentationContext, build_context
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

from runtime.readers.dicom.pixels import READABLE_SYNTAXES
from runtime.service.dicom.wire import MAX_PACKET_BYTES
from runtime.service.settings.sections import Dicom

_LOSSY = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless, uid.JPEG2000, uid.JPEG2000MC, uid.HTJ2K)
_ACCEPTED, _CLASS_NOT_SUPPORTED, _SYNTAXES_NOT_SUPPORTED = 0, 3, 4


class Rejection(NamedTuple):
    """`name` is for the log. The numbers are those of PS3.8 table 9-21."""

    name: str
    result: int
    source: int
    reason: int

    def encode(self) -> bytes:
        primitive = A_ASSOCIATE()
        primitive.result, primitive.result_source, primitive.diagnostic = self.result, self.source, self.reason
        return A_ASSOCIATE_RJ(primitive).encode()


UNKNOWN_CALLER = Rejection("unknown_caller", result=1, source=1, reason=3)
WRONG_TITLE = Rejection("wrong_called_title", result=1, source=1, reason=7)
TOO_MANY = Rejection("too_many", result=2, source=3, reason=2)


def decode_request(packet: bytes) -> A_ASSOCIATE:
    request = A_ASSOCIATE_RQ()
    request.decode(packet)
    return request.to_primitive()


def rejection(request: A_ASSOCIATE, host: str, settings: Dicom) -> Rejection | None:
    """With no list of callers the node is on loopback, where any program may call."""
    if not settings.callers:
        return None
    if not any(
        caller.title == request.calling_ae_title.strip() and caller.may_be_at(host) for caller in settings.callers
    ):
        return UNKNOWN_CALLER
    return WRONG_TITLE if request.called_ae_title.strip() != settings.ae_title else None


def acceptance(request: A_ASSOCIATE) -> tuple[bytes, dict[int | None, uid.UID]]:
    """The reply, and the transfer syntax of each presentation context that it accepts."""
    contexts = [_answer(context) for context in request.presentation_context_definition_list]
    version = ImplementationVersionNameNotification()
    version.implementation_version_name = PYNETDICOM_IMPLEMENTATION_VERSION
    reply = A_ASSOCIATE()
    reply.application_context_name = request.application_context_name
    reply.calling_ae_title, reply.called_ae_title = request.calling_ae_title, request.called_ae_title
    reply.presentation_context_definition_results_list = contexts
    reply.maximum_length_received = MAX_PACKET_BYTES
    reply.implementation_class_uid = PYNETDICOM_IMPLEMENTATION_UID
    reply.user_information.append(version)
    syntaxes = {context.context_id: context.transfer_syntax[0] for context in contexts if context.result == _ACCEPTED}
    return A_ASSOCIATE_AC(reply).encode(), syntaxes


def _answer(proposed: PresentationContext) -> PresentationContext:
    """The sender's first choice is often how it keeps the file. Still, it is never asked for a lossy one needlessly."""
    sop_class = uid.UID(proposed.abstract_syntax or "")
    readable = [syntax for syntax in proposed.transfer_syntax if syntax in READABLE_SYNTAXES]
    answer = build_context(sop_class, min(readable, key=_LOSSY.__contains__, default=uid.ImplicitVRLittleEndian))
    answer.context_id = proposed.context_id
    if sop_class != Verification and not _is_storage(sop_class):
        answer.result = _CLASS_NOT_SUPPORTED
    else:
        answer.result = _ACCEPTED if readable else _SYNTAXES_NOT_SUPPORTED
    return answer


def _is_storage(sop_class: uid.UID) -> bool:
    """Reports and private classes are taken too: a PACS may give up on a whole study if one instance is turned down."""
    is_unknown = not sop_class.keyword
    return is_unknown or ("Storage" in sop_class.name and "Commitment" not in sop_class.name)
