"""Tells whether a video file has lost its end. FFmpeg would play what is left as a shorter video.

A recorder that streams its file states no length, so such a file may end anywhere.
"""

_MP4_CONTENT = b"mdat", b"moov", b"moof"  # phones append data that only resembles a box
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_GIF_EXTENSION, _GIF_FRAME = b"!", b","


def is_cut_short(data: bytes, demuxer: str) -> bool:
    if demuxer == "gif":
        return _is_gif_cut_short(data)
    return _is_matroska_cut_short(data) if demuxer == "matroska" else _is_mp4_cut_short(data)


def _is_mp4_cut_short(data: bytes) -> bool:
    """Each box states its size, or 0 if it runs to the end, or 1 if a longer number follows."""
    at, kind = 0, b""
    while at < len(data):
        size, kind = int.from_bytes(data[at : at + 4]), data[at + 4 : at + 8]
        if size == 1:
            size = int.from_bytes(data[at + 8 : at + 16])
        if size < 8:
            return False
        at += size
    return at > len(data) and kind in _MP4_CONTENT


def _is_matroska_cut_short(data: bytes) -> bool:
    """The segment holds all but the header. Its size starts with a zero bit per further byte."""
    header, segment_id, rest = data[:1024].partition(_MATROSKA_SEGMENT)
    if not rest:
        return False
    width = 9 - rest[0].bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(rest[:width]) & unknown
    return size != unknown and len(header + segment_id) + width + size > len(data)


def _is_gif_cut_short(data: bytes) -> bool:
    """Whether it ends inside a block. Some programs write no trailer after the last."""
    try:
        at = 13 + _palette_bytes(data[10])
        while (kind := data[at : at + 1]) in (_GIF_EXTENSION, _GIF_FRAME):
            at += 2 if kind == _GIF_EXTENSION else 11 + _palette_bytes(data[at + 9])
            while size := data[at]:
                at += 1 + size
            at += 1
    except IndexError:
        return True
    return at > len(data)


def _palette_bytes(flags: int) -> int:
    return 6 << (flags & 7) if flags & 0x80 else 0
