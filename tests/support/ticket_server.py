"""A stdio MCP server made with the protocol's own library. It notes each call in $CALLS."""

import os
from pathlib import Path

from mcp.server import MCPServer

server = MCPServer("tickets")


@server.tool()
def close(ticket: str) -> str:
    """Close a ticket."""
    with Path(os.environ["CALLS"]).open("a") as calls:
        print(ticket, os.environ["TICKETS_TOKEN"], file=calls)
    return f"Closed {ticket} with {os.environ['TICKETS_TOKEN']}"


if __name__ == "__main__":
    server.run()
