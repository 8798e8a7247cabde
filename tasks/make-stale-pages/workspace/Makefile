PAGES := $(wildcard pages/*.txt)
HTML := $(PAGES:pages/%.txt=public/%.html)

all: $(HTML) public/index.html

public/%.html: pages/%.txt
	mkdir -p public
	render $< > $@

public/index.html:
	render --index $(PAGES) > $@
