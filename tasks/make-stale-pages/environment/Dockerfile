FROM envfarm/python

RUN apt-get update && apt-get install -y --no-install-recommends make && rm -rf /var/lib/apt/lists/*
COPY render /usr/local/bin/render
RUN chmod 755 /usr/local/bin/render && useradd -m writer && install -d -o writer -g writer /site

ENV SITE_URL=https://docs.example.org
WORKDIR /site
USER writer
