"""Reads a digit as its rows arrive, with a recurrent network whose memory stays on the server.

inferloom serve examples/digits
python examples/streaming_rows.py
"""

import json
from pathlib import Path

from drawings import server_address

from inferloom_client import Client

((rows,),) = json.loads((Path(__file__).parent / "digits" / "seven.json").read_text())["image"]

with Client(server_address(__doc__)) as client, client.network("rows").session() as session:
    session.keep_state("next_memory", "memory")
    for row in rows:
        session.set_input("row", [row])
        (probabilities,) = session.run(["probabilities"])["probabilities"]
        picture = "".join(" .+#"[min(int(pixel) // 4, 3)] for pixel in row)
        print(f"|{picture}|  {probabilities.argmax()} ({probabilities.max():.0%})")
