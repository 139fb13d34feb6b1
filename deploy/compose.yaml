services:
  coordinator:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    restart: unless-stopped
    ports:
      - "7443:7443"
      - "127.0.0.1:7444:7444"
    volumes:
      - home:/var/lib/suel
      # The folder and not the file, so that a replaced roster is seen.
      - ./roster:/etc/suel:ro
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true

volumes:
  home:
