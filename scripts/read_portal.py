#!/usr/bin/env python3
"""Prints, as JSON, the logs that sqd-py reads from a Portal.

Usage: read_portal.py URL DATASET ADDRESS LAST_BLOCK
"""

import asyncio
import json
import logging
import sys

from sqd import SQD
from sqd.query.evm.fields import LogField


async def main(url: str, dataset: str, address: str, last_block: str) -> None:
    query = SQD(dataset=dataset, portal_url=url).get_logs(
        from_block=0, to_block=int(last_block), address=address, include_fields=list(LogField)
    )
    rows = [
        [block["header"]["number"], log["logIndex"], log["transactionHash"]]
        async for block in query
        for log in block.get("logs", [])
    ]
    print(json.dumps(rows))


logging.disable()
asyncio.run(main(*sys.argv[1:]))
