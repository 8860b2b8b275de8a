"""A WebM's transparency, which a recorded canvas has. It is a second stream inside each packet."""

from typing import cast

import av

_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own ignore the second stream
_PREDICTED_BIT = {"vp8": 0x01, "vp9": 0x04}  # in a frame's first byte
_ID_BYTES = 8  # FFmpeg puts them before the frame


def find_decoder(stream: av.VideoStream) -> av.VideoCodecContext:
    own = stream.codec_context
    if not _has_alpha(stream):
        return own
    decoder = cast(av.VideoCodecContext, av.CodecContext.create(_DECODERS[own.name], "r"))
    decoder.colorspace, decoder.color_range = own.colorspace, own.color_range
    decoder.color_primaries, decoder.color_trc = own.color_primaries, own.color_trc
    return decoder


def is_keyframe(packet: "av.Packet[av.VideoStream]") -> bool:
    """Whether decoding can start here. The transparency has keyframes of its own."""
    if not (packet.is_keyframe and _has_alpha(packet.stream)):
        return packet.is_keyframe
    alpha = bytes(packet.get_sidedata("matroska_block_additional"))[_ID_BYTES:]
    return not (alpha and alpha[0] & _PREDICTED_BIT[packet.stream.codec_context.name])


def _has_alpha(stream: av.VideoStream) -> bool:
    return stream.metadata.get("alpha_mode") == "1" and stream.codec_context.name in _DECODERS
