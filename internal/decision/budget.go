package decision

import "time"

const (
	// maxPrice keeps twenty failed calls within the default reserve.
	maxPrice = 5
	// A call that retries saved earns savedBonus times a success on top, up to maxBonus.
	savedBonus, maxBonus = 5, 0.5
	// Time alone refills a reserve in refillTime: by default, a token in 20 s.
	refillTime = 2000 * time.Second
	// The whole reserve is there for fullReserveFor after the first lost call.
	fullReserveFor = 3 * time.Second
	// After that a client keeps a token for each success of the last keepSeconds. A
	// quiet one keeps quietShare of the reserve, and at least quietTokens.
	keepSeconds, quietShare, quietTokens = 5, 0.06, 6
	// Above busyRate successes a second, savings may pass the ceiling in proportion. A
	// run of bad luck is that much longer, and would otherwise end credit.
	busyRate = 200
	// forgetAfter with no lost call, a budget is as new.
	forgetAfter = time.Minute
	// blip is the longest outage that three attempts by default always ride out.
	blip = 240 * time.Millisecond
)

// Terms size a budget.
type Terms struct {
	Ratio   float64 // tokens that a success earns
	Reserve float64 // the opening balance
}

// Budget limits the calls of one method that retries fail to save. Charging every
// retry would be simpler, but would starve a flaky server of retries that work.
// The zero value is full.
type Budget struct {
	successes traffic
	balance   float64
	lowSince  time.Time // zero while the balance is above half its ceiling

	// A low balance alone may be a blip, whose calls will all be saved and refunded.
	// So credit ends only when a call is also lost.
	noCredit bool

	lost                int // calls lost or refused, less those saved after all
	firstLoss, lastLoss time.Time
	balanceAtFirstLoss  float64
	followsTraffic      bool // the ceiling is no longer the whole reserve
}

// A ticket is a call's standing with the budget.
type ticket struct {
	admitted  bool
	successes int64 // the method's, when the call was admitted
	charged   bool
	paid      float64 // which may be less than the price
	lost      bool
}

// An account is a budget as one policy sees it at one time. With a nil Budget it
// allows everything.
type account struct {
	*Budget
	terms   Terms
	ceiling float64 // the size of the budget at present
	price   float64 // of a call that is not saved: a token for each retry allowed
	now     time.Time
}

// openAccount brings the budget up to date.
func openAccount(p *Policy, t Target, now time.Time) account {
	if t.Budget == nil || p.Budget == nil {
		return account{}
	}
	a := account{Budget: t.Budget, terms: *p.Budget, price: float64(min(p.MaxAttempts-1, maxPrice)), now: now}
	reserve := a.terms.Reserve

	successes, elapsed := a.successes.advance(t.Successes, now)
	a.balance += successes*a.terms.Ratio + reserve*elapsed.Seconds()/refillTime.Seconds()
	if now.Sub(a.lastLoss) >= forgetAfter {
		*a.Budget = Budget{successes: a.successes, balance: reserve, noCredit: reserve < 1, lastLoss: now}
	}

	a.ceiling = max(1, reserve)
	if a.lost > 0 && now.Sub(a.firstLoss) >= fullReserveFor {
		a.followTraffic()
	}
	a.setBalance(a.balance)
	return a
}

// followTraffic lowers the ceiling. A fleet has a reserve in every client, so in
// trouble that lasts, each may keep only its share.
func (a *account) followTraffic() {
	a.ceiling = min(a.ceiling, max(quietTokens, quietShare*a.terms.Reserve, keepSeconds*a.successes.perSecond))
	if !a.followsTraffic {
		// What has been spent since the first loss counts against the new ceiling too.
		spent := a.balanceAtFirstLoss - a.balance
		a.balance = min(a.balance, max(0, a.ceiling-spent))
		a.followsTraffic, a.noCredit = true, true // until the balance is found to be high
	}
}

func (a account) setBalance(balance float64) {
	a.balance = min(balance, a.ceiling*max(1, a.successes.perSecond/busyRate))
	switch {
	case a.balance > a.ceiling/2 && !a.empty():
		a.lowSince, a.noCredit = time.Time{}, false
	case a.lowSince.IsZero():
		a.lowSince = a.now
	}
}

func (a account) empty() bool { return a.Budget != nil && a.balance < 1 }

// admit asks once for all of a call's retries. While there is credit, any number of
// calls can ride out a blip together. Without it a call pays first, so that a crowd
// cannot all spend the same last token.
func (a account) admit(t *ticket) bool {
	switch {
	case a.Budget == nil || t.admitted:
		t.admitted = true
		return true
	case a.noCredit && a.empty():
		a.lose(t)
		return false
	case a.noCredit:
		a.take(t, a.price)
	}
	t.admitted, t.successes = true, a.successes.counted
	return true
}

func (a account) take(t *ticket, tokens float64) {
	t.charged, t.paid = true, tokens
	a.setBalance(a.balance - tokens)
}

// charge takes the price of a call whose retry has failed, once. Credit leaves no
// debt, or one failed burst would stop retries for hours.
func (a account) charge(t *ticket) {
	if !t.charged {
		a.take(t, min(a.price, max(0, a.balance)))
	}
}

// lose counts a call as not saved.
func (a account) lose(t *ticket) {
	if a.lost == 0 {
		a.firstLoss, a.balanceAtFirstLoss = a.now, a.balance
	}
	if !t.lost {
		t.lost = true
		a.lost++
	}
	a.lastLoss, a.noCredit = a.now, !a.lowSince.IsZero()
}

// allHaveFailed reports whether no call has succeeded since this one was admitted.
func (a account) allHaveFailed(t ticket) bool { return a.successes.counted == t.successes }

// outlastedBlip reports whether the balance has been low for longer than a blip.
func (a account) outlastedBlip() bool { return !a.lowSince.IsZero() && a.now.Sub(a.lowSince) >= blip }

// refund undoes all that a saved call cost.
func (a account) refund(t ticket) {
	if a.Budget == nil {
		return
	}
	a.setBalance(a.balance + t.paid + min(savedBonus*a.terms.Ratio, maxBonus))
	if t.lost && a.lost > 0 {
		a.lost--
		if a.lost == 0 {
			a.lastLoss = time.Time{} // there is nothing left to remember
		}
	}
}

// exceededBy reports whether one call has made more retries than a whole reserve.
func (a account) exceededBy(attempts int) bool {
	return a.Budget != nil && float64(attempts) > max(a.terms.Reserve, lostAfter-1)
}
