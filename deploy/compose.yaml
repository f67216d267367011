# A pair with keys. It trains the cubic, unless you mount a job and name it in MESH_JOB.
x-peer: &peer
  image: lockstep-mesh
  # A peer exits with 0 when Docker or the host shuts down, and on-failure would leave it down.
  restart: unless-stopped
  stop_grace_period: 30s
  depends_on:
    keygen:
      condition: service_completed_successfully
  healthcheck:
    test: ["CMD", "mesh", "status"]
    interval: 30s

x-environment: &environment
  MESH_PEERS: tcp://peer0:7700,tcp://peer1:7700
  MESH_BIND: tcp://0.0.0.0:7700
  MESH_TO: tcp://127.0.0.1:7700
  MESH_KEYS: /keys
  MESH_ON_LOSS: cover

services:
  keygen:
    image: lockstep-mesh
    build:
      context: ..
      dockerfile: deploy/Containerfile
    entrypoint: ["sh", "-c", "test -e /keys/peer.key || mesh keygen /keys"]
    volumes: ["keys:/keys"]
  peer0:
    <<: *peer
    environment:
      <<: *environment
      MESH_RANK: "0"
    volumes: ["keys:/keys:ro", "data0:/data"]
  peer1:
    <<: *peer
    environment:
      <<: *environment
      MESH_RANK: "1"
    volumes: ["keys:/keys:ro", "data1:/data"]

volumes:
  keys: {}
  data0: {}
  data1: {}
