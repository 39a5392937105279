site_name: keras-corel
site_dir: build/manual
strict: true
use_directory_urls: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - Start:
      - index.md
      - migrating.md
  - Train:
      - train.md
      - tables.md
      - text.md
      - pictures.md
      - unlabelled.md
  - Serve:
      - answers.md
      - serve.md
  - Maintain:
      - new-classes.md
      - upkeep.md
  - Advanced:
      - tune.md
      - watch.md
      - scale.md
  - Reference:
      - api.md
      - maths.md
      - benchmarks.md

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
            docstring_section_style: list
            heading_level: 3
            line_length: 80
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
