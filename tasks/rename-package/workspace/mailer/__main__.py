import sys

from mailer import Mail, deliver, utils

channel, recipient, day = sys.argv[1:]
print(deliver(channel, Mail(recipient, utils.render("Your payment is due on $day.", day=day))))
