PAGES := $(shell find pages -name '*.txt')
HTML := $(PAGES:pages/%.txt=public/%.html)

.PHONY: all
.DELETE_ON_ERROR:
.SECONDEXPANSION:

all: $(HTML)
	mkdir -p public
	rm -f $(filter-out $(HTML) public/index.html,$(shell find public -name '*.html'))
	render --index $(PAGES) > .index
	cmp -s .index public/index.html || cp .index public/index.html

$(HTML): public/%.html: pages/%.txt layout.html $$(shell render --uses pages/$$*.txt)
	mkdir -p $(@D)
	render $< > $@
