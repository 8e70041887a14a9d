# `make docs` copies the manual into build/manual, with the files of the repository that it links to.
site_name: Roundel
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
strict: true
theme:
  name: readthedocs
  highlightjs: false
extra_css:
  - docs/site.css
hooks:
  - docs/navigation.py
validation:
  links:
    anchors: warn
    absolute_links: warn
    unrecognized_links: warn
