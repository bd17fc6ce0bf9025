from hpcrl.league import Matchmaker, Review


class OnlyTheBot(Matchmaker):
    rival: str = "bot"

    def opponents(self, league, player):
        return {self.rival: 1.0}

    def review(self, league, player, rng):
        return Review(freeze=False, settings={"learning_rate": 0.01 / player.periods})
