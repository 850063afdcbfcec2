"""Videos and documents that other libraries write."""

import contextlib
import http.server
import io
import threading
import time
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from support.pictures import planted

SIZE = (320, 180)


def box_at(number):
    return (20 + 6 * number, 40, 80 + 6 * number, 120)


def moving_box(count=12):
    return [planted(SIZE, box_at(number)) for number in range(count)]


def write_video(path, pictures, milliseconds=None, rotation=0, mirrored=False, codec="libx264", **options):
    """Write the pictures at these times, or 25 in a second. A player turns them `rotation` degrees to the left."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 25)
        stream.width, stream.height = pictures[0].size
        stream.codec_context.time_base = Fraction(1, 1000)
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        for number, picture in enumerate(pictures):
            frame = av.VideoFrame.from_image(picture)
            frame.pts, frame.time_base = milliseconds[number] if milliseconds else 40 * number, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_video(path):
    """Return each frame's time and pixels."""
    with av.open(str(path)) as container:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]


def red_box_in(picture):
    pixels = np.asarray(picture).astype(int)
    return Image.fromarray(pixels[..., 0] - pixels[..., 1] > 128).getbbox()


@contextlib.contextmanager
def network_camera(count=10_000):
    """Yield the URL of a Motion JPEG stream on the loopback address, and the numbers of the frames sent so far."""
    sent = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            with contextlib.suppress(OSError):
                for number in range(count):
                    planted(SIZE, box_at(number % 30)).save(file := io.BytesIO(), "JPEG")
                    head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {file.tell()}\r\n\r\n"
                    self.wfile.write(head.encode() + file.getvalue() + b"\r\n")
                    sent.append(number)
                    time.sleep(0.01)

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://viewer:secret@127.0.0.1:{server.server_port}/video?token=secret", sent
        finally:
            server.shutdown()


def write_pages(path, pictures, **settings):
    """Write a PDF or a TIFF with Pillow, as a scanner would."""
    pictures[0].save(path, save_all=True, append_images=pictures[1:], **settings)
    return path


def drawn_pdf(pages, size=(144, 72), rotation=0):
    """Return a PDF whose pages have these drawing commands, with Helvetica as the font F."""
    font = "<< /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    objects = ["<< /Type /Catalog /Pages 2 0 R >>", f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>"]
    for commands in pages:
        box = f"/MediaBox [0 0 {size[0]} {size[1]}] /Rotate {rotation}"
        objects.append(f"<< /Type /Page /Parent 2 0 R {box} /Resources {font} /Contents {len(objects) + 2} 0 R >>")
        objects.append(f"<< /Length {len(commands)} >>\nstream\n{commands}\nendstream")

    parts, table, length = ["%PDF-1.4\n"], [f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"], 9
    for number, content in enumerate(objects, 1):
        table.append(f"{length:010} 00000 n \n")
        parts.append(f"{number} 0 obj\n{content}\nendobj\n")
        length += len(parts[-1])
    return "".join(
        [*parts, *table, f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{length}\n%%EOF\n"]
    ).encode()
