# Gopher's quality rules and its rules on repeated lines, for English web text in the field `text`
# (Rae et al. 2021, arXiv:2112.11446, appendix A). It needs the "sql" extra. See docs/filtering.md.
#   zephon-prep build --job jobs/clean-web.yaml crawl/ --out clean/
# A --where on the command line is added to these rules, or replaces the one with its name.
where:
  word_count: word_count(text) BETWEEN 50 AND 100000
  mean_word_length: mean_word_length(text) BETWEEN 3 AND 10
  hashes: hash_count(text) / (word_count(text) + punctuation_count(text)) <= 0.1
  ellipses: ellipsis_count(text) / (word_count(text) + punctuation_count(text)) <= 0.1
  bullet_lines: bullet_line_count(text) / line_count(text) <= 0.9
  ellipsis_lines: ellipsis_line_count(text) / line_count(text) <= 0.3
  alphabetic_words: alphabetic_word_count(text) / (word_count(text) + punctuation_count(text)) >= 0.8
  stop_words: stop_word_count(text) >= 2
  # These need a second pass over the text, which reads only the rows that are left.
  duplicate_paragraphs: duplicate_paragraph_fraction(text) <= 0.3
  duplicate_paragraph_characters: duplicate_paragraph_character_fraction(text) <= 0.2
  duplicate_lines: duplicate_line_fraction(text) <= 0.3
  duplicate_line_characters: duplicate_line_character_fraction(text) <= 0.2
