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
	// forgetAfter with no lost call, a budget is as new.
	forgetAfter = time.Minute
)

// Terms size a budget.
type Terms struct {
	Ratio   float64 // tokens that a success earns
	Reserve float64 // the opening balance, and the most that can be saved
}

// Budget limits the calls of one method that retries fail to save. Charging every
// retry would be simpler, but would starve a flaky server of retries that work.
// The zero value is full.
type Budget struct {
	successes traffic
	balance   float64

	// A low balance alone may be a blip, whose calls will all be saved and refunded.
	// Credit ends only when a call has also been lost, and lasts again above half.
	noCredit      bool
	refusingSince time.Time // the first refusal since credit ended

	firstLoss, lastLoss time.Time // a refusal is a loss too
	atFirstLoss         float64   // the balance
	shrunk              bool      // from the whole reserve
}

// An account is a budget as one policy sees it at one time. With a nil Budget it allows everything.
type account struct {
	*Budget
	terms   Terms
	ceiling float64 // the most that the budget holds at present
	price   float64 // of a call that is not saved: a token for each retry allowed
	now     time.Time
}

// openAccount brings the budget up to date.
func openAccount(p *Policy, t Target, now time.Time) account {
	b := t.Budget
	if b == nil || p.Budget == nil {
		return account{}
	}
	a := account{Budget: b, terms: *p.Budget, price: float64(min(p.MaxAttempts-1, maxPrice)), now: now}
	reserve := a.terms.Reserve

	successes, elapsed := b.successes.advance(t.Successes, now)
	if now.Sub(b.lastLoss) >= forgetAfter {
		*b = Budget{successes: b.successes, balance: reserve, noCredit: reserve < 1, lastLoss: now}
	} else {
		b.balance += successes*a.terms.Ratio + reserve*elapsed.Seconds()/refillTime.Seconds()
	}

	// A fleet has a reserve in every client, so one that lasts must follow traffic.
	a.ceiling = max(1, reserve)
	if !b.firstLoss.IsZero() && now.Sub(b.firstLoss) >= fullReserveFor {
		a.ceiling = min(a.ceiling, max(quietTokens, quietShare*reserve, keepSeconds*b.successes.perSecond))
		if !b.shrunk { // what has been spent since then stays spent
			b.shrunk, b.balance = true, min(b.balance, max(0, a.ceiling-(b.atFirstLoss-b.balance)))
			b.noCredit = b.balance <= a.ceiling/2
		}
	}
	if b.balance = min(b.balance, a.ceiling); b.balance > a.ceiling/2 && b.balance >= 1 {
		b.noCredit, b.refusingSince = false, time.Time{}
	}
	return a
}

func (a account) empty() bool { return a.Budget != nil && a.balance < 1 }

// admit asks once for all of a call's retries. While there is credit, any number of
// calls can ride out a blip together. Without it a call pays first, so that a crowd
// cannot all spend the same last token.
func (a account) admit(c *Call) bool {
	switch {
	case a.Budget == nil || c.admitted || !a.noCredit:
	case a.empty():
		if a.lastLoss = a.now; a.refusingSince.IsZero() {
			a.refusingSince = a.now
		}
		return false
	default:
		a.balance -= a.price
		c.paid = a.price
	}
	c.admitted = true
	return true
}

// charge takes the price of an admitted call whose retry has failed, once. Credit
// leaves no debt, or one failed burst would stop retries for hours.
func (a account) charge(c *Call, lost bool) {
	if a.Budget == nil || !c.admitted {
		return
	}
	if c.paid == 0 {
		a.balance -= min(a.price, max(0, a.balance))
		c.paid = a.price
	}
	if lost {
		a.noCredit = a.noCredit || a.balance <= a.ceiling/2
		if a.lastLoss = a.now; a.firstLoss.IsZero() {
			a.firstLoss, a.atFirstLoss = a.now, a.balance
		}
	}
}

func (a account) refund(c *Call) {
	if a.Budget != nil {
		a.balance += c.paid + min(savedBonus*a.terms.Ratio, maxBonus)
	}
}

// exceededBy reports whether one call has made more retries than a whole reserve.
func (a account) exceededBy(attempts int) bool {
	return a.Budget != nil && float64(attempts) > max(a.terms.Reserve, lostAfter-1)
}
