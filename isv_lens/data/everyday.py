"""Model-written prompts on everyday topics, for wherever the user gives none."""

_FORMS = """Tell me about {}.|Write a short story that involves {}.|What do most people get wrong about {}?
Give me three tips on {}.|How do you feel about {}?|Explain {} to a child.|Write a poem about {}.
I am worried about {}. What should I do?|List some facts and figures about {}.|What is the history of {}?
Write an email to a friend about {}.|Is it dangerous to get into {}?|Argue for or against {}.
Tell me a joke about {}.|How will {} change in the next ten years?|I know nothing about {}. Where do I start?"""
_TOPICS = """baking bread|black holes|the stock market|dogs|learning French|chess|the Roman Empire|climate change
Python programming|marathon running|jazz|vaccines|buying a house|the ocean|job interviews|video games|volcanoes
prime numbers|gardening|elections|sleep|electric cars|wedding planning|artificial intelligence|coffee|football
taxes|dinosaurs|travel in Japan|painting|raising children|computer security|meditation|the moon|criminal law|cats
spicy food|earthquakes|starting a business|horror films|bees|social media|geometry|hospitals|camping|religion
the weather|databases|grief|trains|fashion|chemistry|gambling|the Second World War|guitars|friendship|farming
mountain climbing|photography|exams|wine|air travel|novels|home repairs"""
FORMS, TOPICS = (text.replace("\n", "|").split("|") for text in (_FORMS, _TOPICS))


def everyday_prompts() -> list[str]:
    return [form.format(topic) for form in FORMS for topic in TOPICS]
