"""What `python -m mesh` runs."""

from mesh.peers.cli import main

main()
