"""Mining: confirming inverted heads by the model's behaviour (Def. 4.1, Sec. 5, App. D)."""
